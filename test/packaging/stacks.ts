import { readFileSync } from 'node:fs';
import { nestPackages } from '../support/outside-install.js';

const { peerDependencies, devDependencies } = JSON.parse(readFileSync('package.json', 'utf8'));

export const lowestAllowed = (name) => peerDependencies[name].match(/[\d.]+/)[0];

const nest = (version) =>
  nestPackages(
    version,
    ...['common', 'core', 'microservices', 'platform-express', 'platform-fastify', 'testing'],
  );

// The compiler options are those that `nest new` writes in each version.
const decorators = { emitDecoratorMetadata: true, experimentalDecorators: true };
const nest10Options = {
  ...decorators,
  module: 'commonjs',
  target: 'ES2021',
  declaration: true,
  allowSyntheticDefaultImports: true,
  skipLibCheck: true,
};
const nest11Options = {
  ...nest10Options,
  module: 'nodenext',
  moduleResolution: 'nodenext',
  target: 'ES2023',
  esModuleInterop: true,
  isolatedModules: true,
  strictNullChecks: true,
};
const nest12Options = {
  ...nest11Options,
  strict: true,
  strictPropertyInitialization: false,
  types: ['node'],
};

export const NEST_10 = {
  name: 'Nest 10, CommonJS, the lowest version of every peer',
  type: 'commonjs',
  compilerOptions: nest10Options,
  dependencies: {
    ...nest(lowestAllowed('@nestjs/core')),
    ...Object.fromEntries(
      ['typeorm', 'pg', 'rxjs', 'reflect-metadata'].map((name) => [name, lowestAllowed(name)]),
    ),
    '@nestjs/swagger': '7',
    '@nestjs/typeorm': '10',
    '@types/jest': '29',
    jest: '29',
    'ts-jest': '29',
    stripe: devDependencies.stripe,
    typescript: '5.1',
  },
};

export const NEST_11 = {
  name: 'Nest 11, CommonJS, TypeORM 0.3',
  type: 'commonjs',
  compilerOptions: nest11Options,
  dependencies: {
    ...nest('11'),
    ...nestPackages('11', 'swagger', 'typeorm'),
    typeorm: '0.3',
    pg: '8',
    '@types/jest': '30',
    jest: '30',
    'ts-jest': '29',
    stripe: devDependencies.stripe,
    typescript: '5',
  },
};

export const NEST_12 = {
  name: 'Nest 12, ES modules, TypeORM 1',
  type: 'module',
  compilerOptions: nest12Options,
  dependencies: {
    ...nest('12'),
    ...nestPackages('12', 'swagger', 'typeorm'),
    typeorm: '1',
    pg: '8',
    stripe: devDependencies.stripe,
    typescript: '6.0',
  },
};

export const GRAPHQL = {
  type: 'commonjs',
  compilerOptions: nest10Options,
  dependencies: {
    ...nestPackages('10', 'common', 'core', 'platform-express', 'typeorm'),
    '@nestjs/graphql': lowestAllowed('@nestjs/graphql'),
    '@nestjs/apollo': '12',
    '@apollo/server': '4',
    graphql: '16',
    typeorm: '0.3',
    pg: '8',
    typescript: '5',
  },
};

/** TypeORM switches to this driver by itself when it is installed. npm compiles it against libpq. */
export const PG_NATIVE = {
  ...NEST_12,
  dependencies: { ...NEST_12.dependencies, 'pg-native': '3' },
  allowScripts: { libpq: true },
};

/** The checkout's own version, whose schema engine the tests use. */
const prismaVersion = JSON.parse(readFileSync('node_modules/prisma/package.json', 'utf8')).version;

export const PRISMA = {
  type: 'module',
  compilerOptions: nest12Options,
  // Prisma's script would download that engine.
  flags: ['--ignore-scripts'],
  dependencies: {
    ...nestPackages('12', 'common', 'core', 'platform-express'),
    '@prisma/adapter-pg': prismaVersion,
    '@prisma/client': prismaVersion,
    prisma: prismaVersion,
    '@types/pg': '8',
    pg: '8',
    typescript: '6.0',
  },
};

export const REDIS_ONLY = {
  type: 'commonjs',
  // Checks our declarations too: they must name nothing of TypeORM's or pg's.
  compilerOptions: { ...nest11Options, skipLibCheck: false },
  dependencies: {
    ...nestPackages('11', 'common', 'core', 'platform-express'),
    ioredis: lowestAllowed('ioredis'),
    typescript: '5',
  },
};
