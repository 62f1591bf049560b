"""From sweeps to cost curves to an answer. It has numbers only; `report/` has the words."""
