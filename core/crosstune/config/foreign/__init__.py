"""The config keys of transformers, TRL and EasyDeL, and what becomes of each here."""
