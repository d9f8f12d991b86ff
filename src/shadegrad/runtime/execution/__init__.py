"""An opened adapter: its memory, its pipelines and the order of its work. It knows no tensor."""
