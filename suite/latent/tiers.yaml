smoke: []
slow: []
