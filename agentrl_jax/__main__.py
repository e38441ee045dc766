from agentrl_jax.run.cli import app

if __name__ == "__main__":
    app(prog_name="agentrl-jax")
