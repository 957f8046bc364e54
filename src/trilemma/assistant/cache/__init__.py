"""Answers kept for reuse: by the exact request, or by the meaning of its last question.

Start with `AnswerCache` in `stage.py`. `matching.py` decides whether two questions mean the same, from the terms that
`questions.py` parses them into. `calibration.py` is the command `calibrate`.
"""
