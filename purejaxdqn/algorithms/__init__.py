"""DQN and PQN, in pure JAX and with no I/O. Start reading at `dqn.py`.

Other packages train through a `Program` (`program.py`), and treat its state as opaque.
"""
