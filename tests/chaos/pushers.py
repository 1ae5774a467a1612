"""Clients that push numbered records while things break, and keep a ledger of what they were told."""

import itertools
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from airflow_odf.errors import OdfError

_CLIENTS = 2
_MAX_BATCH = 5


@dataclass
class Ledger:
    """Batches of record numbers. An unacknowledged one may or may not have been stored."""

    acknowledged: list = field(default_factory=list)
    unacknowledged: list = field(default_factory=list)
    # Answers that no outage excuses.
    wrong_answers: list = field(default_factory=list)


@contextmanager
def pushing(cluster, source, seed):
    ledger, stopping = Ledger(), threading.Event()

    def send(client, batch):
        try:
            return client.push(source, "".join(f"{n}\n" for n in batch).encode(), idempotency_key=f"batch-{batch[0]}")
        except OdfError as error:
            if not error.recoverable:
                ledger.wrong_answers.append(f"{error.kind}, said to be unrecoverable: {error}")
            return None

    def work(number, client):
        chance = random.Random(f"{seed}/{number}")
        for first in itertools.count(number * _MAX_BATCH, _CLIENTS * _MAX_BATCH):
            batch = range(first, first + chance.randint(1, _MAX_BATCH))
            attempts, repeat = chance.choice((1, 3, 10)), chance.random() < 0.1
            while not (receipt := send(client, batch)) and (attempts := attempts - 1) and not stopping.wait(1):
                pass
            (ledger.acknowledged if receipt else ledger.unacknowledged).append(batch)
            # As a client would that lost the answer.
            if receipt and repeat and (again := send(client, batch)) and not again["duplicate"]:
                ledger.wrong_answers.append(f"{batch} was accepted twice")
            if stopping.wait(1):
                return

    threads = [threading.Thread(target=work, args=(number, cluster.client())) for number in range(_CLIENTS)]
    for thread in threads:
        thread.start()
    try:
        yield ledger
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
