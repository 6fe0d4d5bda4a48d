"""`towline run` puts this folder on PYTHONPATH, to reach a Python that has no towline_replace.pth.

Without the hook, a Python of another environment would run the original engine, and nobody would know.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _folder]

sys.path.append(os.path.dirname(os.path.dirname(_folder)))
try:
    __import__("_towline_replace").install()
finally:
    sys.path.pop()

# Python goes on as if this file were not there. It ignores the error if there is no other sitecustomize.
del sys.modules[__name__]
__import__(__name__)
