"""FedAvg with Flower's legacy gRPC API, which is its faster one. It runs in its own environment.

flower.py serve PORT CLIENTS ROUNDS WEIGHTS
flower.py join PORT ROUNDS WEIGHTS
"""

import sys

import flwr
import numpy as np


class Nudger(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        for array in parameters:
            if array.dtype.kind == "f":
                array += 1e-6
        return parameters, 8, {}


def serve(port, clients, rounds, weights):
    def announce(number, parameters):
        if number:
            print(f"Round {number}/", flush=True)

    class Strategy(flwr.server.strategy.FedAvg):
        # The inherited one would first decode the model, for an evaluation that is not wanted.
        evaluate = staticmethod(announce)

    strategy = Strategy(
        fraction_evaluate=0,
        min_fit_clients=int(clients),
        min_available_clients=int(clients),
        initial_parameters=flwr.common.ndarrays_to_parameters(list(np.load(weights).values())),
    )
    flwr.server.start_server(
        server_address=f"127.0.0.1:{port}",
        config=flwr.server.ServerConfig(int(rounds)),
        strategy=strategy,
    )


def join(port, *_):
    flwr.client.start_client(server_address=f"127.0.0.1:{port}", client=Nudger().to_client())


if __name__ == "__main__":
    {"serve": serve, "join": join}[sys.argv[1]](*sys.argv[2:])
