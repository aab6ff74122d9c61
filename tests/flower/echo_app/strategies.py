"""A Flower app whose name an installed package has too. It tells what a node ran, and read."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.supernode.runtime import run_clientapp

EDITION = "first"
WARM = "torch" in sys.modules
client = ClientApp()
server = ServerApp()


@client.query()
def tell(message, context):
    from clients.data.readers.sources import open_site
    from clients.protocol.data_settings import DataSettings

    site = open_site(context.node_config["data"], "site", DataSettings())
    top = max(part.inputs().max() for part in (site.train, site.test))
    kept = len(list(Path(os.environ["FUGAS_SCRATCH"]).glob("*/")))
    told = f"{EDITION} warm={WARM} top={top:g} kept={kept}"
    return Message(RecordDict({"reply": ConfigRecord({"told": told})}), reply_to=message)


@client.query("die")
def die(message, context):
    me, how = psutil.Process(), message.content["order"]["how"]
    if how == "replying":
        run_clientapp.push_objects = lambda *_, **__: me.kill()
        return Message(RecordDict({"reply": ConfigRecord({"told": "half"})}), reply_to=message)
    if how == "exit":
        sys.exit()
    victim = {"clientapp": me, "executor": me.parent(), "supernode": me.parent().parent()}[how]
    os.kill(victim.pid, signal.SIGKILL)
    time.sleep(60)


@server.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.2)
    for how in context.run_config["steps"].split():
        order = RecordDict({"order": ConfigRecord({"how": how})})
        message = Message(order, nodes[0], "query" if how == "tell" else "query.die")
        sent, waiting = time.monotonic(), list(grid.push_messages([message]))
        while not (replies := list(grid.pull_messages(waiting))) and time.monotonic() < sent + 90:
            time.sleep(0.2)
        (reply,) = replies
        told = reply.error.reason if reply.has_error() else reply.content["reply"]["told"]
        print(f"after {time.monotonic() - sent:.1f} s, told: {told}")
