"""One decode step through a layer of each kind, in which every call is judged on its own inputs."""
