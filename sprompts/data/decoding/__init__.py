"""The steps of `sprompts.data.images.decode_image`: a decoder per format, and the conversion to 8-bit RGB."""
