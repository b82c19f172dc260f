/** Sends `bodies` from that many clients, each one request at a time, and gives the answers in order. */
export async function traffic(t, path, clients, bodies) {
  const answers = [];
  let next = 0;
  const client = async (name) => {
    for (let at; (at = next++) < bodies.length;)
      answers[at] = await t.post(path, { client: name, body: bodies[at] });
  };
  await Promise.all(Array.from({ length: clients }, (_, index) => client(`client ${index}`)));
  return answers;
}

export const times = (count, make) => Array.from({ length: count }, (_, index) => make(index));

export const countOf = (answers, status) => answers.filter((each) => each.status === status).length;
