"""Finds the features in a serialized `tf.train.Example` without copying them."""

_LENGTH_DELIMITED_WIRE_TYPE = 2


def split_features(record: bytes) -> dict[bytes, memoryview]:
    """Returns each serialized `Feature` of the `tf.train.Example` in `record`, by key, without copying."""
    (feature_map,) = _split_fields(memoryview(record))
    return {bytes(key): feature for key, feature in map(_split_fields, _split_fields(feature_map))}


def get_first_bytes(feature: memoryview) -> memoryview:
    """Returns `bytes_list.value[0]` of the serialized `feature`."""
    return _split_fields(_split_fields(feature)[0])[0]


def _split_fields(message: memoryview) -> list[memoryview]:
    """Returns the payloads of a protobuf `message` whose fields are all length-delimited, with one-byte tags."""
    payloads = []
    position = 0
    while position < len(message):
        if message[position] & 0x87 != _LENGTH_DELIMITED_WIRE_TYPE:
            raise ValueError(f"unexpected protobuf tag {message[position]}")
        length = shift = 0
        while True:  # The length is a varint: 7 bits per byte, and the high bit is set in all bytes but the last.
            position += 1
            length |= (message[position] & 0x7F) << shift
            shift += 7
            if message[position] < 0x80:
                break
        position += 1 + length
        payloads.append(message[position - length : position])
    return payloads
