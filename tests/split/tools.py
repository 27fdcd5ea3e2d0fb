"""Either rule, with its gradients."""

import torch
import torch.nn.functional as F

import isodelta

RULES = ["gated_delta_rule", "kimi_delta_attention"]


def tokens(kind, rule, length, heads=1, v_heads=2, batch=1):
    """Each head has another weak gate and the first has none, so that much of a state outlives a segment."""
    x = kind.tokens(length, heads, v_heads, batch)
    rates = torch.linspace(0, 0.01, v_heads, device=kind.device)
    if rule == "kimi_delta_attention":
        g = F.logsigmoid(torch.randn(*x.g.shape, kind.key_dim, device=kind.device)) * rates[:, None]
    else:
        g = F.logsigmoid(torch.randn_like(x.g)) * rates
    return x._replace(g=g, beta=x.beta * kind.key_dim / 256)


def results(function, x, state, d_out, d_state, **options):
    """The output, the final state, and the gradients of the tokens and the initial state."""
    leaves = [y.detach().requires_grad_() for y in (*x, state)]
    o, final = function(*leaves[:5], initial_state=leaves[5], output_final_state=True, **options)
    return o.detach(), final.detach(), *torch.autograd.grad((o, final), leaves, (d_out.to(o), d_state.to(final)))


def exact_results(rule, x, state, d_out, d_state, **options):
    options = {name: y.cpu() if torch.is_tensor(y) else y for name, y in options.items()}
    inputs = [y.cpu().double() for y in (*x, state)]
    return results(getattr(isodelta.reference, rule), inputs[:5], inputs[5], d_out, d_state, **options)
