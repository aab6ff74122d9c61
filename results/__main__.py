from results.canary_tables import draw_together
from results.page import PAGE, render
from results.per_sample.tables import draw

PAGE.write_text(render(), encoding="utf-8")
draw(PAGE.with_suffix(".png"))
draw_together(PAGE.with_name("canaries.png"))
