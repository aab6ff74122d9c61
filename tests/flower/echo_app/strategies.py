"""A Flower app whose name an installed package has too. It tells what a node ran, and read."""

import os
import sys
import time
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

EDITION = "first"
WARM = "torch" in sys.modules
client = ClientApp()
server = ServerApp()


@client.query()
def tell(message, context):
    from clients.data.readers.sources import open_site
    from clients.protocol.run_setup import DataSettings

    site = open_site(context.node_config["data"], "site", DataSettings())
    top = max(part.inputs().max() for part in (site.train, site.test))
    kept = len(list(Path(os.environ["FUGAS_SCRATCH"]).glob("*/")))
    told = f"{EDITION} warm={WARM} top={top:g} kept={kept}"
    return Message(RecordDict({"reply": ConfigRecord({"told": told})}), reply_to=message)


@server.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.2)
    (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[0], "query")], timeout=120)
    print("told:", reply.error if reply.has_error() else reply.content["reply"]["told"])
