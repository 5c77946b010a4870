"""Writers of label formats. They take plain records, whether of a data set or of predictions."""
