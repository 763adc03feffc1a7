from alphafold_paddle.runtime import start_paddle

start_paddle()
