"""A small HTTP/1.1 client that receives bodies straight into their buffers."""
