"""Takes a plain classifier to 2-bit weights and 4-bit activations, with and without training."""

import equinox as eqx
import jax
import optax

import bitfold

keys = jax.random.split(jax.random.key(0), 4)
labels = jax.random.randint(keys[0], (2048,), 0, 16)
x = 0.5 * jax.random.normal(keys[1], (16, 64))[labels] + jax.random.normal(keys[2], (2048, 64))


@eqx.filter_jit
def train(model, steps=150):
    arrays, rest = eqx.partition(model, eqx.is_array)
    adam = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def loss(arrays):
        logits = jax.vmap(eqx.combine(arrays, rest))(x[:1024])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:1024]).mean()

    def step(_, carry):
        updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return eqx.combine(jax.lax.fori_loop(0, steps, step, (arrays, adam.init(arrays)))[0], rest)


model = train(eqx.nn.MLP(64, 16, width_size=64, depth=1, key=keys[3]))
start = bitfold.trainable(
    model, "int2", x[:256], activations="int4", call=lambda m, x: jax.vmap(m)(x)
)
student = train(start)
qmodel = bitfold.quantize(student)

print(bitfold.report(qmodel))
contenders = {"float": model, "rounded": start, "trained": student, "trained and packed": qmodel}
for name, contender in contenders.items():
    right = jax.vmap(contender)(x[1024:]).argmax(-1) == labels[1024:]
    print(f"{name}: {right.mean():.1%} of unseen points right")
