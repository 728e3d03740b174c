from dlio._native.columns import Bytes, Ints

class PieceDecoder:
    def decode(self, samples: Ints, pieces: Ints, raw: Bytes, out: Bytes) -> None: ...
