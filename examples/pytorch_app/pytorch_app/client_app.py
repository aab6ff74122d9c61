"""What each site runs."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from clients import TracedDataset, audit_hook, site_mod  # FUGAS
from pytorch_app import task

app = ClientApp(mods=[site_mod])  # FUGAS


def own_data(context: Context) -> tuple[Dataset, Dataset]:
    config = context.node_config
    train_set, test_set = task.load_data(config["partition-id"], config["num-partitions"])
    train_set = TracedDataset(train_set, context, strength=1, block=1)  # FUGAS, for a verdict
    return train_set, test_set


@app.train()
def train(message: Message, context: Context) -> Message:
    model, data = task.load_model(message.content["arrays"]), own_data(context)[0]
    loss = task.train(model, DataLoader(data, 32, shuffle=True), message.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    data = own_data(context)[1]
    loss, accuracy = task.test(task.load_model(message.content["arrays"]), data)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(data)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@audit_hook(app)  # FUGAS, for a verdict, as are the next three lines
def sample_losses(arrays: ArrayRecord, context: Context) -> tuple:
    model = task.load_model(arrays).eval()
    return own_data(context)[0], lambda b: cross_entropy(model(b[0]), b[1], reduction="none")
