def load(backend, adapter, limits):
    return {}
