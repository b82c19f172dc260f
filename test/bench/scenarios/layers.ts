import { ADAPTERS } from '../../layers/adapters.js';
import { POSTGRES, UNPROTECTED } from '../contenders.js';
import { compare } from '../race.js';
import { FIRST_CALL, REPLAY } from './throughput.js';

async function measure(lab, layer, apps) {
  const parts = [];
  for (const app of apps) await lab.warmUp(app);
  for (const { title, jobFor } of [FIRST_CALL, REPLAY]) {
    const entrants = [];
    for (const app of apps)
      entrants.push({ name: app.contender.name, runs: [{ app, job: await jobFor(app) }] });
    parts.push(`${layer}, ${title.toLowerCase()}:`, await compare(lab, entrants));
  }
  return parts;
}

export async function layers(lab) {
  const parts = [];
  for (const layer of Object.keys(ADAPTERS)) {
    await lab.withNewApp({ ...UNPROTECTED, layer }, (without) =>
      lab.withNewApp({ ...POSTGRES, layer }, async (protectedApp) => {
        parts.push(...(await measure(lab, layer, [without, protectedApp])));
      }),
    );
  }
  return {
    title: 'Data layers',
    about: "One insert in the layer's own transaction, against the same layer unprotected.",
    text: parts.join('\n\n'),
  };
}
