"""The model folder, which is the lasting format of trained weights, and the import of other people's."""
