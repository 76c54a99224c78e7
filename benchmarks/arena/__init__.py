"""Success against load in each kind of everyday trouble, beside the usual ways of retrying."""
