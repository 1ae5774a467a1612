"""A strict server for the smart transfer protocol, written from a description of how kamu behaves.

It shares no message code with the client. Whatever kamu would not accept is added to `violations`.
"""

import base64
import hashlib
import io
import json
import struct
import tarfile
from contextlib import suppress

from airflow_odf.datasets.blocks import Block
from airflow_odf.datasets.commit import Commit
from airflow_odf.datasets.dataset import Dataset
from airflow_odf.datasets.identifiers import hash_bytes
from airflow_odf.datasets.state import ChainState
from airflow_odf.datasets.storage import LocalStorage
from tests.support.network import Reply

TEXT, CLOSE = 1, 8
FOLDERS = {"DataSlice": "data", "Checkpoint": "checkpoints"}
PREFIX = "/acme/cities/"


class Closed(Exception):
    pass


class Peer:
    """The server's end of a WebSocket."""

    def __init__(self, reader, writer, tamper):
        self.reader, self.writer, self.tamper = reader, writer, tamper

    def receive(self, *keys):
        start = self.reader.read(2)
        assert start, "the client left without a close frame"
        size = start[1] & 127
        if size > 125:
            size = int.from_bytes(self.reader.read(2 if size == 126 else 8))
        mask = self.reader.read(4)
        payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.reader.read(size)))
        if start[0] == 128 | CLOSE:
            assert payload[:2] == struct.pack("!H", 1000)
            self.frame(CLOSE, payload)
            raise Closed
        assert start[0] == 128 | TEXT, f"a frame of type {start[0]:#x}"
        message = json.loads(payload)
        assert set(message) == set(keys), message
        return message

    def send(self, message):
        self.frame(TEXT, json.dumps(self.tamper(message)).encode())

    def fail(self, name, **details):
        self.frame(CLOSE, struct.pack("!H", 1011) + json.dumps({"Err": {name: details}}).encode())
        raise Closed

    def frame(self, opcode, payload):
        size = len(payload)
        length = bytes([size]) if size < 126 else struct.pack(*(("!BH", 126) if size < 2**16 else ("!BQ", 127)), size)
        self.writer.write(bytes([128 | opcode]) + length + payload)


class SmartServer:
    """One dataset at `url`, kept in `folder`. `tamper` may replace each message that the server sends."""

    def __init__(self, serve, folder, token, **options):
        self.dataset = Dataset(LocalStorage(folder), cache="ignore")
        self.token = token
        self.violations = []
        self.tamper = lambda message: message
        # Before it commits a push, the server calls this with the Peer.
        self.before_commit = lambda peer: None
        self.prompts_answered = 0
        self.http = serve(self.answer, **options)
        self.url = f"odf+{self.http.url}{PREFIX.rstrip('/')}"
        # Set to a server with `answer_signed` to hand out pre-signed URLs instead of this server's own routes.
        self.bucket = None

    def answer(self, request):
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return Reply(401)
        key = request.path.removeprefix(PREFIX)
        if key in ("pull", "push"):
            return self._upgrade(request, self._pull if key == "pull" else self._push)
        return self._file(request, key)

    def answer_signed(self, request):
        key, _, query = request.path[1:].partition("?")
        if query != "signature=abc" or "Authorization" in request.headers or request.headers["x-signed"] != "1":
            return Reply(403)
        return self._file(request, key)

    def _file(self, request, key):
        if request.method == "PUT":
            if "Content-Length" not in request.headers or not key.endswith(hash_bytes(request.body)):
                return Reply(400)
            self.dataset.storage.write(key, request.body)
            return Reply()
        content = self.dataset.storage.read(key)
        if content and key.startswith("blocks/"):
            block = Block.decode(content)
            fields = {"system_time": block.system_time, "prev_hash": block.prev_hash, "sequence": block.sequence}
            content = Block.build(block.event, **fields, version=3).data
        return Reply(404) if content is None else Reply(body=content)

    def _upgrade(self, request, session):
        if request.headers["x-odf-smtp-version"] != "1" or "Sec-WebSocket-Protocol" in request.headers:
            return Reply(400)

        def converse(reader, writer):
            peer = Peer(reader, writer, self.tamper)
            try:
                with suppress(Closed, ConnectionError):
                    session(peer)
                    peer.receive("nothing more")
            except Exception as error:
                self.violations.append(error)

        digest = hashlib.sha1(f"{request.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        accept = base64.b64encode(digest.digest()).decode()
        headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
        return Reply(101, headers=headers, then=converse)

    def _pull(self, peer):
        request = peer.receive("begin_after", "stop_at", "force_update_if_diverged")
        head, after = self.dataset.head(), request["begin_after"]
        blocks = list(self.dataset.walk(head, until=after))[::-1]
        if after and blocks and blocks[0].prev_hash != after and not request["force_update_if_diverged"]:
            return peer.send({"Err": {"InvalidInterval": {"head": head, "tail": after}}})
        peer.send({"Ok": {"transfer_plan": plan_of(blocks)}})
        peer.receive()
        peer.send({"blocks": batch_of((block.hash, block.data) for block in blocks)})
        while True:
            files = peer.receive("object_files")["object_files"]
            assert files
            strategies = [
                {"object_file": file, "pull_strategy": "HttpDownload", "download_from": self._place(file)}
                for file in files
            ]
            peer.send({"object_transfer_strategies": strategies})

    def _push(self, peer):
        keys = ("current_head", "transfer_plan", "force_update_if_diverged", "visibility_for_created_dataset")
        request, state = peer.receive(*keys), self.dataset.state()
        assert request["visibility_for_created_dataset"] == "Private"
        if request["current_head"] != state.head:
            heads = {"actual_head": request["current_head"], "expected_head": state.head}
            return peer.send({"Err": {"InvalidHead": heads}})
        peer.send({"Ok": {}})

        blocks = _blocks_in(peer.receive("new_blocks")["new_blocks"])
        assert request["transfer_plan"] == plan_of(blocks)
        if state.exists and blocks[0].kind == "Seed" and blocks[0].event["datasetId"] != state.did:
            peer.fail("SeedBlockOverwriteRestricted")
        peer.send({"Ok": {}})
        if not state.exists:
            creation = Commit(self.dataset)
            creation.append_block(blocks.pop(0))
            creation.publish()
        self._take_files(peer)

        peer.receive()
        self.before_commit(peer)
        commit = Commit(self.dataset)
        if blocks and blocks[0].prev_hash != commit.base.head:
            assert request["force_update_if_diverged"]
            commit.rewind(ChainState())
        for block in blocks:
            commit.append_block(block)
        commit.publish()
        return peer.send({})

    def _take_files(self, peer):
        request = peer.receive("object_files", "is_truncated")
        strategies = [
            {"object_file": file, "push_strategy": "SkipUpload", "upload_to": None}
            if self.dataset.storage.stat(_key(file))
            else {"object_file": file, "push_strategy": "HttpUpload", "upload_to": self._place(file)}
            for file in request["object_files"]
        ]
        peer.send({"Ok": {"object_transfer_strategies": strategies}})
        peer.send({})
        while (details := peer.receive("details")["details"]) != "Complete":
            assert 0 <= details["Running"]["uploaded_objects_count"] <= len(strategies)
            self.prompts_answered += 1
        if request["is_truncated"]:
            self._take_files(peer)

    def _place(self, file):
        if self.bucket:
            url, headers = f"{self.bucket.url}/{_key(file)}?signature=abc", {"x-signed": "1"}
        else:
            url = f"{self.http.url}{PREFIX}{_key(file)}"
            headers = {"x-odf-smtp-version": "1", "authorization": f"Bearer {self.token}"}
        return {"url": url, "headers": [{"name": k, "value": v} for k, v in headers.items()], "expires_at": None}


def plan_of(blocks):
    sizes = [size for block in blocks for size in block.files.values()]
    return {
        "num_blocks": len(blocks),
        "num_objects": len(sizes),
        "num_records": sum(block.slice.num_records for block in blocks if block.slice),
        "bytes_in_raw_blocks": sum(len(block.data) for block in blocks),
        "bytes_in_raw_objects": sum(sizes),
    }


def batch_of(entries):
    entries, buffer = list(entries), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT) as archive:
        for name, content in entries:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    payload = list(buffer.getvalue())
    return {"num_blocks": len(entries), "media_type": "application/tar+gzip", "encoding": "raw", "payload": payload}


def _blocks_in(batch):
    assert (batch["media_type"], batch["encoding"], type(batch["payload"])) == ("application/tar+gzip", "raw", list)
    with tarfile.open(fileobj=io.BytesIO(bytes(batch["payload"])), mode="r:gz") as archive:
        blocks = [Block.decode(archive.extractfile(member).read()) for member in archive]
        assert archive.getnames() == [block.hash for block in blocks]
    assert len(blocks) == batch["num_blocks"]
    return blocks


def _key(file):
    assert set(file) == {"object_type", "physical_hash", "size"}
    return f"{FOLDERS[file['object_type']]}/{file['physical_hash']}"
