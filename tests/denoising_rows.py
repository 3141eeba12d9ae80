"""Reads denoising batches back into text, knowing only the format."""

import re
from itertools import pairwise

import numpy as np
from tiny_models import PAIRS

TEXTS = [" ".join(english for english, _ in PAIRS[start % 7 :: 1 + start % 5]) for start in range(24)]


def sentinel_ids(tokenizer):
    found = (re.fullmatch(r"<extra_id_(\d+)>", piece) for piece in tokenizer.get_vocab())
    return tokenizer.convert_tokens_to_ids(
        [each[0] for each in sorted(filter(None, found), key=lambda m: int(m[1]))]
    )


def rebuild(source, target, sentinels):
    """The text of a row without its frame, and a flag for each token that was hidden."""
    used = [index for index in source if index in sentinels]
    assert used == [index for index in target if index in sentinels] == list(sentinels[: len(used)])
    if not used:
        assert source and target
        return source + target, [False] * len(source) + [True] * len(target)
    assert target[0] == used[0]
    spans = {}
    for index in target:
        if index in sentinels:
            span = spans[index] = []
        else:
            span.append(index)
    assert all(spans.values())
    assert not any(a in spans and b in spans for a, b in pairwise(source))
    text = [each for index in source for each in spans.get(index, [index])]
    return text, [index in spans for index in source for _ in spans.get(index, [index])]


def rows_of(task, batches=None, **plan):
    """For each row of an epoch: its denoiser, its text, and what was hidden."""
    sentinels, leading = sentinel_ids(task.tokenizer), task._corruption.frame.leading
    trailing, modes = task._corruption.frame.trailing, {each.label: each.mode for each in task.denoisers}
    for batch in batches or task.updates(**{"batch_tokens": 1000, "seed": 0, "epoch": 0} | plan):
        for row, group in enumerate(batch.groups):
            source, target = (side.ids[row, : side.lengths[row]].tolist() for side in batch.sides.values())
            mode = task.tokenizer.convert_tokens_to_ids([modes[group]]) if modes[group] else []
            for ids, opening in [(source, [*leading, *mode]), (target, leading)]:
                assert ids[: len(opening)] == opening and ids[-len(trailing) :] == trailing
                del ids[: len(opening)], ids[-len(trailing) :]
            yield (str(group), *rebuild(source, target, sentinels))


def span_lengths(hidden):
    edges = np.flatnonzero(np.diff(np.concatenate([[0], hidden, [0]]).astype(int)))
    return edges[1::2] - edges[::2]
