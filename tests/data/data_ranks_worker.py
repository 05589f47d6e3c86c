"""One of two ranks. It opens the folders under `sys.argv[1]`, and prints what happened as JSON."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from gan_ddp import UserError
from gan_ddp.config.schema import DataConfig
from gan_ddp.data import Batches, open_data
from gan_ddp.data.store import store
from gan_ddp.distributed.world import join_world

TIMEOUT = 3
root, builds, write = Path(sys.argv[1]), [], store.write


def counted_write(*args, **options):
    builds.append(args)
    time.sleep(TIMEOUT + 1 if len(builds) == 1 and world.is_leader else 0)
    write(*args, **options)


def attempt(folder, group, **options):
    try:
        return open_data(DataConfig(source=str(root / folder), resolution=4, **options), group)
    except UserError as error:
        return str(error)


store.write = counted_write
with join_world("cpu", TIMEOUT) as world:
    data = attempt("photos", world)
    images = Batches(data, 0, 4, slice(2 * world.rank, 2 * world.rank + 2), False, "cpu").at(0)["target"]
    seen = {"builds": len(builds), "greys": ((images[:, 0, 0, 0] + 1) * 127.5).round().tolist()}
    seen["ruined"] = attempt("ruined", world)

    node, own_cache = replace(world, local_rank=0, local_size=1), str(root / f"cache{world.rank}")
    seen["copies"] = attempt(["photos", "copy"][world.rank], node, cache_dir=own_cache).fingerprint
    seen["different"] = attempt(["photos", "edited"][world.rank], node, cache_dir=own_cache)
    seen["missing"] = attempt(["photos", "absent"][world.rank], node, cache_dir=own_cache)
print(json.dumps(seen))
