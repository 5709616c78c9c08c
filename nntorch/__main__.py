from nntorch.cli import app

app(prog_name="nntorch")
