def get_config():
    return {
        "recipe": "baseline",
        "parallel": 1,
        "data": {"source": "en", "target": "de"},
        "vocabulary": {"size": 330},
        "model": {"encoder_layers": 1, "decoder_layers": 1, "width": 8, "feedforward": 8, "heads": 2},
        "train": {"steps": 8, "batch_tokens": 128, "validate_every": 4, "precision": "float32"},
        "teachers": {"l2r": 2, "r2l": 0},
        "decode": {"precision": "float32"},
    }
