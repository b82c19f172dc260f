import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import { createNodeResolver, importX } from 'eslint-plugin-import-x';
import ts from 'typescript-eslint';

const LIBRARY = 'libs/idempotency/src';

/** The folders that each layer may import besides its own. `testing/` may import any. */
const LAYERS = {
  client: [],
  core: [],
  postgres: ['core'],
  redis: ['core'],
  transport: ['core'],
  typeorm: ['core', 'postgres/session.ts'],
  pg: ['core', 'postgres/session.ts'],
  http: ['core', 'transport'],
  messaging: ['core', 'transport'],
  graphql: ['core', 'transport', 'http'],
  nest: ['core', 'postgres', 'redis', 'transport', 'typeorm', 'pg', 'http', 'messaging', 'graphql'],
};

const zones = Object.entries(LAYERS).map(([layer, below]) => ({
  target: `${LIBRARY}/${layer}`,
  from: LIBRARY,
  except: [layer, ...below],
  message: `${layer}/ may import ${below.join(', ') || 'no other folder'}.`,
}));

/** The parts of `postgres/`. Each may import those before it, so none imports the nets. */
const POSTGRES = ['connection', 'tables', 'locks', 'transaction', 'claims', 'safety-nets'];

for (const [index, part] of POSTGRES.entries()) {
  const allowed = [...POSTGRES.slice(0, index + 1), 'errors.ts'];
  if (index > POSTGRES.indexOf('locks')) allowed.push('store-context.ts');
  zones.push({
    target: `${LIBRARY}/postgres/${part}`,
    from: `${LIBRARY}/postgres`,
    except: allowed,
    message: `Of postgres/, ${part}/ may import ${allowed.join(', ')}.`,
  });
}

const OWN_NAME = {
  regex: '^nestjs-idempotency-keys(/|$)',
  message: 'Inside the library, import the file itself.',
};
const TYPEORM = {
  regex: '^(@nestjs/)?typeorm(/|$)',
  message: 'This layer knows no ORM: use typeorm/.',
};

export default defineConfig(
  { ignores: ['dist', 'build', 'coverage', '.data'] },
  js.configs.recommended,
  ts.configs.recommended,
  {
    files: ['**/*.{js,cjs,mjs}'],
    languageOptions: { globals: { process: 'readonly', console: 'readonly', URL: 'readonly' } },
  },
  {
    files: ['{libs,apps,docs}/**/*.ts', 'ormconfig.ts'],
    extends: [ts.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
    },
  },
  {
    files: [`${LIBRARY}/**/*.ts`],
    plugins: { 'import-x': importX },
    settings: {
      'import-x/extensions': ['.ts'],
      'import-x/resolver-next': [createNodeResolver({ extensionAlias: { '.js': ['.ts', '.js'] } })],
    },
    rules: {
      'import-x/no-cycle': ['error', { ignoreExternal: true }],
      'import-x/no-restricted-paths': ['error', { basePath: import.meta.dirname, zones }],
      'no-restricted-imports': ['error', { patterns: [OWN_NAME] }],
    },
  },
  {
    files: [`${LIBRARY}/{client,core,pg,postgres,redis,transport}/**/*.ts`],
    rules: { 'no-restricted-imports': ['error', { patterns: [OWN_NAME, TYPEORM] }] },
  },
);
