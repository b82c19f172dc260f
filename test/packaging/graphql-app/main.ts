import { ApolloDriver } from '@nestjs/apollo';
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import {
  Args,
  createUnionType,
  Field,
  GraphQLModule,
  Int,
  Mutation,
  ObjectType,
  Query,
  Resolver,
} from '@nestjs/graphql';
import { TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency-keys';
import { Column, CreateDateColumn, DataSource, Entity, PrimaryGeneratedColumn } from 'typeorm';

@Entity()
@ObjectType()
class Charge {
  @PrimaryGeneratedColumn() @Field(() => Int) id: number;
  @Column() amount: number;
  @CreateDateColumn() @Field() createdAt: Date;
}

const Attempt = createUnionType({ name: 'Attempt', types: () => [Charge] });

@Resolver()
@Idempotent()
class ChargesResolver {
  constructor(private readonly dataSource: DataSource) {}

  @Query(() => Int)
  count() {
    return this.dataSource.manager.count(Charge);
  }

  @Mutation(() => Attempt)
  charge(@Args('amount') amount: number) {
    const charges = this.dataSource.getRepository(Charge);
    return charges.save(charges.create({ amount }));
  }
}

@Module({
  imports: [
    TypeOrmModule.forRoot({
      type: 'postgres',
      url: process.env.DATABASE_URL,
      entities: [Charge],
      synchronize: true,
    }),
    GraphQLModule.forRoot({ driver: ApolloDriver, autoSchemaFile: true }),
    IdempotencyModule.forRoot({ clientId: 'shop' }),
  ],
  providers: [ChargesResolver],
})
class AppModule {}

void NestFactory.create(AppModule).then((app) => app.listen(process.env.PORT!, '127.0.0.1'));
