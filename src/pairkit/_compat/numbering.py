"""Version 0.1 wrote the kind of a kernel's term as a number, in pickles and in exported programs."""

from pairkit._pairs import terms


def numbered_term(kind: int) -> terms.Term:
    if kind < 0:
        return terms.Power(-kind)
    return terms.Matern(kind - 3) if kind >= 3 else (terms.Exponential, terms.RationalQuadratic, terms.Negated)[kind]()
