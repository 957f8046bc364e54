"""From measurements to answers about other loads: the sweep's search, fitting a twin, predicting and sizing."""
