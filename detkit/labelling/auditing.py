def find_suspects(model, splits): raise NotImplementedError
