// Each contender's process loads its own library and no other.
const protection = await import(`./protections/${process.env.PROTECTION}.js`);

export const { imports, Protected, Pruner, inSteps = withoutSteps } = protection;

function withoutSteps(checkout) {
  const call = (_name, work) => work();
  return (body) => checkout(body, call, call);
}
