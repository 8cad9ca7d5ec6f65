"""Small programs, made from seeds, that must do on both runtimes what a simple model says.

| file            | job                                                            | imports teamtape |
|-----------------|----------------------------------------------------------------|------------------|
| `program.py`    | a program, and the outcome of each of its actions, as data     | no               |
| `behaviour.py`  | what a program's own tools, hooks and scripted models do       | no               |
| `generating.py` | from a seed to a program                                       | no               |
| `features.py`   | which features a program uses, and the quick sample            | no               |
| `model/`        | from a program to its right outcomes                           | no               |
| `building.py`   | from a program to agents and teams                             | public names     |
| `summaries.py`  | a summariser that loses nothing, and its reverse               | no               |
| `running.py`    | from a program to its real outcomes                            | public names     |

Every text in a program holds a mark, such as `#q3` or `#a1.9f2c`. A request is compared by the marks in each of its
messages, so the prompts' wording is free to change. An answer holds a hash of the marks that its author was shown, and
a tool's result a hash of the state that it left, so a fault anywhere also changes all that follows from it.

To add a feature: give it a field or an action in `program.py`, draw it in `generating.py`, say what it must do in
`model/`, use it in `building.py` or `running.py`, and the quick sample takes in a program that has it.
"""
