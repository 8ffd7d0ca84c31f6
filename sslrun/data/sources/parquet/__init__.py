"""Reads images at random from Parquet files, as Hugging Face publishes its data sets, without unpacking them."""
