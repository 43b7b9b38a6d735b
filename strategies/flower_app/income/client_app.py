import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedlpl_record import RecordingMod
from income import task

app = ClientApp(mods=[RecordingMod()])  # records if the run config sets fedlpl-trace


@app.train()
def train(message: Message, context: Context) -> Message:
    client, config = context.node_config["partition-id"], message.content["config"]
    torch.manual_seed(1000 * client + config["server-round"])
    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = task.encode(task.rows_of(client))
    task.train(model, inputs, labels, config.get("proximal-mu", 0.0))
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
