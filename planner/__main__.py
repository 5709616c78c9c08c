from planner.command import app

app(prog_name="python -m planner")
