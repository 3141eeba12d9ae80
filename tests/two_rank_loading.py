"""One of two Gloo processes: reads shards by both loaders, trains on them, and writes what it saw."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from lddl_shards import PIECES, numbers_in
from tiny_encoders import config_of, word_pieces

import seqlab as sl
from seqlab.compat import get_bert_pretrain_data_loader

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
shards, tokenizer, seen = folder / "shards", word_pieces(PIECES), {}
loaders = {
    "native": sl.ShardLoader(shards, tokenizer=tokenizer, batch_size=8, rank=rank, ranks=2),
    "compat": get_bert_pretrain_data_loader(
        shards, rank, vocab_file=folder / "vocab.txt", data_loader_kwargs={"batch_size": 4}, log_dir=folder
    ),
}
for name, loader in loaders.items():
    seen[name] = []
    for batch in loader:
        dist.barrier()  # would hang if the ranks took unequal steps
        seen[name].append(numbers_in(batch))

task, seen["train"] = sl.MaskedLM(config_of("bert"), shards, tokenizer=tokenizer), []
task.model.register_forward_pre_hook(
    lambda model, _, inputs: seen["train"].append(len(inputs["input_ids"])) if model.training else None,
    with_kwargs=True,
)
seen["loss"] = sl.train(
    task, folder / "run", epochs=1, batch_tokens=120, precision="fp32"
).history.loss.tolist()
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
