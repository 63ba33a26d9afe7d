"""Images in rows: finding them, decoding them, and what the model's processor makes of them."""
