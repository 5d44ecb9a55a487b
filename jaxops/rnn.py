"""Recurrent layers over sequences, their single steps, and their weights."""

from jaxops._rnn.gru import GRUGates, gru, gru_block_cell, gru_cell
from jaxops._rnn.lstm import LSTMGates, LSTMState, lstm, lstm_block, lstm_block_cell, lstm_cell
from jaxops._rnn.sequence import bidirectional
from jaxops._rnn.simple import SRUOutputs, simple_rnn, sru, sru_cell
from jaxops._rnn.unroll import unroll
from jaxops._rnn.weights import GRUWeights, LSTMWeights, RNNWeights, SRUWeights

__all__ = [
    "GRUGates",
    "GRUWeights",
    "LSTMGates",
    "LSTMState",
    "LSTMWeights",
    "RNNWeights",
    "SRUOutputs",
    "SRUWeights",
    "bidirectional",
    "gru",
    "gru_block_cell",
    "gru_cell",
    "lstm",
    "lstm_block",
    "lstm_block_cell",
    "lstm_cell",
    "simple_rnn",
    "sru",
    "sru_cell",
    "unroll",
]
