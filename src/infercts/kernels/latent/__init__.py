"""Dense and sparse latent attention, and the merge of two results."""
