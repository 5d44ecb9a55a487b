"""SameDiff's FlatBuffers file: a reader, a writer, and the table of ND4J's ops."""
