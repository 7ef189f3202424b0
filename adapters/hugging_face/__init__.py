"""The parts of the layout `parquet`, and the download from the Hugging Face hub."""
