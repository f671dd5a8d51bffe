"""The MXFP4 sparse indexer: writers, logits, top-k, and the layers and plans above them."""
