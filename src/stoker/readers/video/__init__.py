"""`Video`: indexing, decoding and labelling the frames of video files."""
