"""The exponential moving average (EMA) of the weights, which validation and the final model use."""

from relflow.nn.network import Network
from relflow.training.parameters import FlatParameters

# A step has weight 8 / (step + 7) in the average, which forgets the initial weights quickly, or else this weight.
MIN_STEP_WEIGHT = 0.004


class WeightAverage:
    def __init__(self, network: Network, parameters: FlatParameters) -> None:
        self.live_network, self.live_values = network, parameters.values
        self.network = Network.from_weights(network.layout, network.export_weights()).requires_grad_(False)
        self.network.set_device(str(parameters.device), False)
        averages = dict(zip(network.parameters(), self.network.parameters(), strict=True))
        self.values = parameters.flatten_tensors([averages.pop(parameter) for parameter in parameters.dense])
        # Frozen parameters need no average, and that of a sparse table would cost a pass over all its rows.
        for live, average in averages.items():
            average.data = live.data

    def update(self, step: int) -> None:
        """Take in the live weights after optimizer step `step`, which counts from 1."""
        self.values.lerp_(self.live_values, max(MIN_STEP_WEIGHT, 8 / (step + 7)))

    def get_network(self) -> Network:
        """Return the averaged network, with the live network's buffers."""
        for average, live in zip(self.network.buffers(), self.live_network.buffers(), strict=True):
            average.copy_(live)
        return self.network
