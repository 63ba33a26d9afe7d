"""What turns an image into rows of features: patches, a tower, and a projector."""
