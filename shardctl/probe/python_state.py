"""The arrays that the user's function returns. It is dry-run, so none of them is allocated."""

from . import compat, own_code, state_answer
from .errors import Refusal
from .protocol import PYTHON, PythonAnswer, PythonQuestion


@PYTHON.handler
def run(question: PythonQuestion, scratch: str) -> PythonAnswer:
    code = question["code"]
    target = own_code.prepare(question["hardware"], question["rules"])
    mesh = None
    if question["mesh"]:
        mesh = compat.make_mesh(question["mesh"], code["explicit"])

    result = own_code.find(code)
    if own_code.is_function(result):
        result = own_code.call(result, code, mesh)
    elif code["settings"]:
        raise Refusal(
            f"{own_code.name_of(code)} is no function, so it takes no KEY=VALUE", "leave them out"
        )

    answer, own_mesh = state_answer.of(result, code["target"], mesh, question["optimizer"])
    if own_mesh is not None and own_mesh is not mesh:
        answer["is_its_own_mesh"] = True
        answer["across_slices"] = target.across_slices(own_mesh) if target else None
    return answer
