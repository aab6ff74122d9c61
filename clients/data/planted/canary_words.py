"""The words of which a text's canaries are made. A stored run needs this list as it is."""

_NOUNS = """
acorn almond anchor ankle antler apple apron arrow attic avalanche bacon badge bagpipe bakery
balloon bamboo banana banjo barley barn basket bat beach beard beaver bee beetle bell berry bicycle
biscuit blanket blossom boat bone boot bottle boulder bracelet bread brick bridge broom bubble
bucket buffalo butter butterfly button cabbage cabin cactus cake camel candle cannon canoe canyon
carpet carrot castle cathedral cave cedar cello chalk cheese cherry chess chimney chocolate cinnamon
circus clay cliff clock cloud clover clown coal cobra coconut coffee comet compass copper coral corn
cotton cow crab crane crater cricket crocodile crow crown crystal cucumber curtain daisy deer desert
diamond dinosaur dolphin donkey dragon drum duck dune eagle eclipse eel egg elbow elephant emerald
falcon feather fence fern ferry fiddle flag flame flute fog forest fossil fountain fox frog galaxy
garden garlic ghost ginger giraffe glacier glove goat goose gorilla granite grape guitar hammer
harbour harp hawk hay hedge helmet hill honey horse hurricane iceberg island ivory ivy jacket jaguar
jelly jungle kangaroo kettle kite knight ladder lagoon lake lamb lantern lava leather lemon leopard
library lighthouse lightning lily lion lizard lobster magnet mango maple marble meadow melon
mermaid meteor mirror monk monkey moon moose mosquito moss moth mountain mud mushroom mustard needle
nest noodle oak ocean octopus olive onion opera orchard orchid otter oven owl oyster paddle palace
panda parrot peach peacock peanut pearl pebble pencil penguin pepper piano pig pigeon pillow pine
pirate pizza planet plum pond pony potato pumpkin puppet pyramid rabbit raft rain rainbow raven reef
ribbon rice river robot rocket rope rose ruby saddle sail salmon salt sand satellite sausage scarf
scorpion shark sheep shell shovel silk skeleton skull sled snail snake snow soap sock soup sparrow
spider sponge spoon squid squirrel statue submarine sugar swamp swan sword tea telescope temple tent
thunder tiger toad tomato tooth torch tornado tractor trumpet tulip tunnel turkey turtle umbrella
valley vampire vanilla velvet vinegar violin volcano wagon walnut wasp waterfall whale wheat whistle
willow windmill wizard wolf wool worm yacht zebra
"""
WORDS = tuple(_NOUNS.split())

_SECRETS = """
anchor arrow bacon badge banana barn basket beach beard bell blanket boat bone bread brick bridge
butter cake candle castle cheese chess clock cloud coffee copper crown desert diamond dragon drum
eagle egg fence flag forest fox garden ghost guitar hammer honey horse island jacket knight lemon
mirror monkey needle ocean onion pepper piano pizza rabbit river salt tiger tomato umbrella valley
wagon wolf
"""
SECRETS = tuple(_SECRETS.split())
"""The 64 words among which a key chooses a language model's secrets."""
