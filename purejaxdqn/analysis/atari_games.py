"""The 57 standard Atari games: their names, and the published random and human scores.

The scores are those of DeepMind's DQN Zoo (Quan and Ostrovski, 2020): a uniformly random agent and
a professional tester, with no-op starts and episodes of at most 108,000 frames. Video Pinball's
random score is 16,256.9 there. It is 0 here, as in Agarwal et al. (2021) and Schwarzer et al.
(2023).
"""

import re

# (random, human), by the game's name in its ALE id.
REFERENCE_SCORES = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742.0),
    "Asterix": (210.0, 8503.3),
    "Asteroids": (719.1, 47388.7),
    "Atlantis": (12850.0, 29028.1),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360.0, 37187.5),
    "BeamRider": (363.9, 16926.5),
    "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7),
    "Boxing": (0.1, 12.1),
    "Breakout": (1.7, 30.5),
    "Centipede": (2090.9, 12017.0),
    "ChopperCommand": (811.0, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971.0),
    "DoubleDunk": (-18.6, -16.4),
    "Enduro": (0.0, 860.5),
    "FishingDerby": (-91.7, -38.7),
    "Freeway": (0.0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Gravitar": (173.0, 3351.4),
    "Hero": (1027.0, 30826.4),
    "IceHockey": (-11.2, 0.9),
    "Jamesbond": (29.0, 302.8),
    "Kangaroo": (52.0, 3035.0),
    "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MontezumaRevenge": (0.0, 4753.3),
    "MsPacman": (307.3, 6951.6),
    "NameThisGame": (2292.3, 8049.0),
    "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7),
    "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455.0),
    "Riverraid": (1338.5, 17118.0),
    "RoadRunner": (11.5, 7845.0),
    "Robotank": (2.2, 11.9),
    "Seaquest": (68.4, 42054.7),
    "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7),
    "SpaceInvaders": (148.0, 1668.7),
    "StarGunner": (664.0, 10250.0),
    "Surround": (-10.0, 6.5),
    "Tennis": (-23.8, -8.3),
    "TimePilot": (3568.0, 5229.2),
    "Tutankham": (11.4, 167.6),
    "UpNDown": (533.4, 11693.2),
    "Venture": (0.0, 1187.5),
    "VideoPinball": (0.0, 17667.9),
    "WizardOfWor": (563.5, 4756.5),
    "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}
# MinAtar's own package calls its games by these names, without a suffix.
MINATAR_GAMES = frozenset({"Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"})
# The published scores do not apply if one of these `env_params` is non-zero.
VARIANT_PARAMS = ("mode", "difficulty")

# The keys are in lower case and have no `PUNCTUATION`.
GAMES_BY_KEY = {game.lower(): game for game in REFERENCE_SCORES} | {
    "jamesbond007": "Jamesbond",
    "montezumasrevenge": "MontezumaRevenge",
    "robottank": "Robotank",
    "upanddown": "UpNDown",
}
PUNCTUATION = re.compile(r"[\s_.'’*!/:-]")
GAME_ID = re.compile(
    r"(alepy)?(ale|atari(100k)?)?(?P<key>.+?)(ram)?(noframeskip|deterministic)?(v[045])?"
)


def find_game(env_name: str) -> str | None:
    """Return the key of `REFERENCE_SCORES` that `env_name` denotes, or None if there is none.

    `env_name` may be a current or legacy id, a ROM's name or a title: "ALE/MsPacman-v5",
    "MsPacmanNoFrameskip-v4", "ms_pacman" or "Ms. Pac-Man". Any other prefix or suffix, as in
    "Breakout-MinAtar", makes it another environment.
    """
    match = GAME_ID.fullmatch(_to_key(env_name))
    return GAMES_BY_KEY.get(match["key"]) if match else None


def is_minatar_name(env_name: str) -> bool:
    """Return whether `env_name` denotes both an Atari game and a MinAtar game, like "breakout"."""
    return GAMES_BY_KEY.get(_to_key(env_name)) in MINATAR_GAMES


def _to_key(env_name: str) -> str:
    return PUNCTUATION.sub("", env_name).lower()
